from tests.support import processes

# Each script then starts in a fork that has done the slow imports.
processes.preload('tests.support.toolboxes.running')
