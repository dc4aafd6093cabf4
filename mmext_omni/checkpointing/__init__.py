"""Saves checkpoints safely, guards the work dir, and resumes a run exactly.

Each job has a hook: ``checkpoint_hook.py`` and ``atomic_hook.py`` save,
``work_dir_hook.py`` guards the folder, ``resume_hook.py`` holds the loop's state, and
``config_hook.py`` deals with a config that has changed since the checkpoint.
"""
