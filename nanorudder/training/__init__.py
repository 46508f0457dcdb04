"""What is added to train.py: torchrun, the variants, curves, and a pretrained model's fit."""
