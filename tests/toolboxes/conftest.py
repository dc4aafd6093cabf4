import os

from tests.support import processes

# Each script then starts in a fork that has done the slow imports.
processes.preload('tests.support.toolboxes.running')
os.environ['NO_ALBUMENTATIONS_UPDATE'] = '1'  # or its import asks the internet
