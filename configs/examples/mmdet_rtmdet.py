"""mmdet's RTMDet, with a second COCO-format dataset.

Expects data/coco, and data/web/{train,val}.json over data/web/images.
"""

_base_ = 'mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py'
custom_imports = dict(imports=['mmext_omni'])

web = dict(data_root='data/web/', data_prefix=dict(img='images/'))
web_train, web_val = dict(web, ann_file='train.json'), dict(web, ann_file='val.json')

# The base has a `type`, so its epochs and validation intervals stay.
train_cfg = dict(
    type='OmniEpochTrainLoop',
    sources=dict(web=dict(like='main', dataset=web_train)),
)
sets = dict(web=dict(like='main', dataloader=dict(dataset=web_val)))
val_cfg = dict(type='OmniValLoop', sources=sets)
test_cfg = dict(type='OmniTestLoop', sources=sets)
