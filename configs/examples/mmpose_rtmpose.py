"""mmpose's RTMPose, with a second dataset that has COCO's keypoints.

Expects data/coco, and data/web/{train,val}.json over data/web/images.
"""

_base_ = 'mmpose::body_2d_keypoint/rtmpose/coco/rtmpose-t_8xb256-420e_coco-256x192.py'
custom_imports = dict(imports=['mmext_omni'])

web = dict(data_root='data/web/', data_prefix=dict(img='images/'))
web_train, web_val = dict(web, ann_file='train.json'), dict(web, ann_file='val.json')

train_cfg = dict(
    _delete_=True,  # for the base's by_epoch, so its other settings are repeated
    type='OmniEpochTrainLoop',
    max_epochs=420,
    val_interval=10,
    sources=dict(web=dict(like='main', dataset=web_train)),
)
sets = dict(web=dict(like='main', dataloader=dict(dataset=web_val)))
val_cfg = dict(type='OmniValLoop', sources=sets)
test_cfg = dict(type='OmniTestLoop', sources=sets)
default_hooks = dict(checkpoint=dict(save_best='mean/coco/AP'))
