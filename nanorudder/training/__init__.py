"""What is added to train.py: locked folders, curves, and a pretrained model's fit."""
