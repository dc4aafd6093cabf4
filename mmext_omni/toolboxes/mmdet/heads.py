"""Where mmdet's heads keep a row for each class."""

from __future__ import annotations

from ..common.heads import ClassLayer

_DENSE = r'(retina|conv|atss|gfl|tood|vfnet)_cls|cls_score|cls_convs\.\d+\.\d+'
LAYERS = (
    ClassLayer(rf'bbox_head\.({_DENSE})', block='cls_out_channels'),
    ClassLayer(r'(multi_level_conv_cls|rtm_cls)\.\d+|reppoints_cls_out'),
    ClassLayer(r'convs_pred\.\d+', block='num_attrib', before=5),  # YOLOv3
    ClassLayer(r'heatmap_head\.2|(tl|br)_heat\.\d+\.1\.conv|center_prior'),
    ClassLayer(r'(aux_)?cls_branches\.\d+|dn_query_generator\.label_embedding'),
    ClassLayer(r'fc_cls(\.\d+)?|fc_mask_iou|glbctx_head\.fc'),
    ClassLayer(r'fc_reg(\.\d+)?', widths=(4,)),
    ClassLayer(r'mask_head(\.\d+)?\.(conv_logits|conv_cls|segm_branch\.segm_conv)'),
    ClassLayer(r'cls_embed', among='all'),
    ClassLayer(r'^semantic_head\.conv_logits', among='stuff'),
)
