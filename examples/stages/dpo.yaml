# Stage 2: not to hedge, from pairs.
model: runs/stages/sft
output_dir: runs/stages/dpo
algorithm: {name: dpo, beta: 0.5}
steps: 10
data:
  train: runs/stages-data/sure-train.jsonl
  eval: runs/stages-data/sure-test.jsonl
optimizer: {lr: 3e-6}
