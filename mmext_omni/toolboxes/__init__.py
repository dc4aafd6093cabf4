"""What is known of the OpenMMLab toolboxes. None of them is imported."""
