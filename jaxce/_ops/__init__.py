"""The ops on logits, a file each."""
