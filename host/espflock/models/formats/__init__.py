"""Other people's model and tokenizer files, in and out. Nothing here unpickles a file or runs its code."""
