"""``OmniFSDP``, and the checks for all that FSDP would get wrong without a word."""
