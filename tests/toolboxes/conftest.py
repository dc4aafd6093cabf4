from .. import processes

# Each script then starts in a fork that has done the slow imports.
processes.preload('tests.toolboxes.running')
