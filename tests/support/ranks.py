from unittest.mock import patch


def on_each_rank(make, world_size):
    """`make()` as each rank would see it. Real ranks are too slow for this."""
    samplers = []
    for rank in range(world_size):
        with patch(
            'mmext_omni.samplers.base.get_dist_info', return_value=(rank, world_size)
        ):
            samplers.append(make())
    return samplers
