# DeepVoting+ with the paper's settings: VGG-16 pool4, trained on whole images.
model:
  class_path: lightning_modules.DeepVotingPlus
data:
  class_path: datamodules.PartData
trainer:
  max_epochs: 20
