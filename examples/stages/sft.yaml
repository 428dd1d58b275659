# Stage 1 of `make stages`: the form of a reply, from chats.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/stages/sft
algorithm: sft
steps: 20
data:
  train: runs/stages-data/chats-train.jsonl
  eval: runs/stages-data/chats-test.jsonl
optimizer: {lr: 5e-5, schedule: linear}
