"""Tests an exported task with nothing but its own toolbox: TOOLBOX FOLDER IMAGE."""

import importlib
import pickle
import runpy
import sys
from pathlib import Path


def infer(toolbox, folder, image):
    apis, weights = importlib.import_module(f'{toolbox}.apis'), f'{folder}/model.pth'
    if toolbox == 'mmdet':  # which takes the config from the checkpoint
        inferencer = apis.DetInferencer(weights=weights, show_progress=False)
        return inferencer(image, return_datasamples=True)['predictions'][0], inferencer
    if toolbox == 'mmseg':
        inferencer = apis.MMSegInferencer(f'{folder}/config.py', weights)
        return inferencer(image, return_datasamples=True), inferencer
    inferencer = apis.ImageClassificationInferencer(f'{folder}/config.py', weights)
    return inferencer(image, return_datasamples=True)[0], inferencer


def main(toolbox, folder, image):
    for package in {'mmext_omni', 'mmdet', 'mmseg', 'mmpretrain'} - {toolbox}:
        sys.modules[package] = None
    home = Path(importlib.import_module(toolbox).__file__).parent
    files = f'{folder}/config.py', f'{folder}/model.pth'
    sys.argv = ['test.py', *files, '--work-dir', f'{folder}/test']
    runpy.run_path(str(home / '.mim/tools/test.py'), run_name='__main__')
    sample, inferencer = infer(toolbox, folder, image)
    model = vars(inferencer.model)
    classes = (model.get('dataset_meta') or model['_dataset_meta'])['classes']
    Path(folder, 'inferred.pkl').write_bytes(pickle.dumps((sample, list(classes))))


if __name__ == '__main__':
    main(*sys.argv[1:])
