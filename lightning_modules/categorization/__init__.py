"""LightningModules that train on image-level labels."""
