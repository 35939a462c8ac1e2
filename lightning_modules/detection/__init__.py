"""LightningModules that train on annotated parts."""
