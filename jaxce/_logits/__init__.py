"""What the ops on logits share. `run.py` is the way in."""
