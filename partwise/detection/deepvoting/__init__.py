"""DeepVoting, ScaleNet, and the baselines that replace the voting layer."""
