from setuptools import find_packages, setup

# These sit beside the package in a checkout, and inside it once installed.
BESIDE = {
    f'mmext_omni.{folder.replace("/", ".")}': folder
    for folder in ('configs/demo', 'configs/examples', 'tools')
}

setup(
    packages=[*find_packages(include=['mmext_omni', 'mmext_omni.*']), *BESIDE],
    package_dir=BESIDE,
)
