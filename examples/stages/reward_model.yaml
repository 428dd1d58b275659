# Stage 3: a scorer that likes sure replies, and those that offer more help.
model: runs/stages/sft
output_dir: runs/stages/reward_model
algorithm: reward_model
steps: 20
data:
  train: runs/stages-data/both-train.jsonl
  eval: runs/stages-data/both-test.jsonl
optimizer: {lr: 1e-4}
