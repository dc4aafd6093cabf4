from setuptools import find_packages, setup

# The configs sit beside the package in a checkout, and inside it once installed.
CONFIGS = {
    f'mmext_omni.configs.{name}': f'configs/{name}' for name in ('demo', 'examples')
}

setup(
    packages=[*find_packages(include=['mmext_omni', 'mmext_omni.*']), *CONFIGS],
    package_dir=CONFIGS,
)
