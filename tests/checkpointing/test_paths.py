from pathlib import Path

from mmext_omni.checkpointing.paths import put_in_place


def folder(name, shards):
    Path(name, shards).mkdir(parents=True)
    Path(name, shards, '0.distcp').touch()
    Path(name, 'rest.pth').write_text(shards)
    return Path(name)


def test_a_folder_replaces_one_in_which_a_kill_cut_a_deletion_short():
    target = folder('iter_8.pth', '.checkpoint.doomed')
    put_in_place(folder('draft', 'shards_new'), target)
    assert sorted(path.name for path in target.iterdir()) == ['rest.pth', 'shards_new']
    assert (target / 'rest.pth').read_text() == 'shards_new'
    assert not Path('draft').exists()
