"""What reaches the vis backends, with and without `flat_log_keys`."""

import json
from pathlib import Path

from mmengine.registry import VISBACKENDS
from mmengine.visualization import BaseVisBackend

from mmext_omni import OmniEvalHook
from tests.support.toys import by_epoch, log_of, source, train, validation


@VISBACKENDS.register_module()
class FilePerKey(BaseVisBackend):
    """A tracker that writes keys as paths, where `loss/web` collides with `loss`."""

    experiment = None

    def _init_env(self):
        pass

    def add_scalars(self, scalar_dict, step=0, file_path=None, **kwargs):
        for key, value in scalar_dict.items():
            path = Path('tracked', key)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f'{value}')


def run(flat, backend):
    sets = dict(web=dict(dataloader=source(3, 'web')))
    return train(
        by_epoch(sources=dict(web=source(4, 'web')), flat_log_keys=flat),
        hooks=[OmniEvalHook(initial=True)],
        visualizer=dict(type='Visualizer', vis_backends=[dict(type=backend)]),
        **validation(val_cfg=dict(type='OmniValLoop', sources=sets)),
    )


def test_flat_keys_serve_a_tracker_that_writes_them_as_paths():
    runner = run(True, 'FilePerKey')
    files = {path.name: path.read_text() for path in Path('tracked').iterdir()}
    assert {'loss', 'loss.web', 'passes.web', 'mean.error'} < set(files)
    assert (float(files['samples.web']), float(files['web.count'])) == (20, 3)
    assert 'loss/web' in log_of(runner)


def test_a_training_line_has_its_plain_keys_first():
    scalars = Path(run(False, 'LocalVisBackend').log_dir, 'vis_data/scalars.json')
    lines = map(json.loads, scalars.read_text().splitlines())
    slashes = ['/' in key for key in next(line for line in lines if 'loss/web' in line)]
    assert slashes == sorted(slashes)
