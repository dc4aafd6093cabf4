from setuptools import find_packages, setup

setup(
    # The configs sit beside the package in a checkout, and inside it once installed.
    packages=[
        *find_packages(include=['mmext_omni', 'mmext_omni.*']),
        'mmext_omni.configs.demo',
    ],
    package_dir={'mmext_omni.configs.demo': 'configs/demo'},
)
