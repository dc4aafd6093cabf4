"""mmseg's DeepLabV3 on Cityscapes, with a second dataset that has other classes.

Expects data/cityscapes, and data/web/{images,masks}/{train,val}.
"""

_base_ = 'mmseg::deeplabv3/deeplabv3_r18-d8_4xb2-80k_cityscapes-512x1024.py'
custom_imports = dict(imports=['mmext_omni'])

web = dict(
    type='BaseSegDataset',
    data_root='data/web',
    metainfo=dict(classes=('sky', 'street', 'kite')),  # the masks hold 0, 1 and 2
)
web_train, web_val = (
    dict(web, data_prefix=dict(img_path=f'images/{part}', seg_map_path=f'masks/{part}'))
    for part in ('train', 'val')
)
labels = dict(street='road', kite=None)

train_cfg = dict(
    type='OmniIterTrainLoop',
    sources=dict(web=dict(like='main', dataset=web_train, labels=labels)),
)
sets = dict(web=dict(like='main', dataloader=dict(dataset=web_val), labels=labels))
val_cfg = dict(type='OmniValLoop', sources=sets)
test_cfg = dict(type='OmniTestLoop', sources=sets)
