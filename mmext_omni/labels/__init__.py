"""Gives each task of a model one list of classes, and maps every dataset to it by name.

``config.py`` reads a config's sources and sets, and ``run.py`` does the rest. A dataset
is first opened, which reads only its names (``opened.py``). The names of the training
sources give the list (``class_list.py``). Each dataset is then built in the model's
numbers (``building.py``), and a set's metrics get predictions in the classes that it
labels (``scoring.py``). ``classes_hook.py`` keeps checkpoints in step with the list.
"""
