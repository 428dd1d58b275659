# Teaches SmolVLM to describe a shape by its colour, from rewards alone. `make pictures` draws the shapes and runs this.
model: HuggingFaceTB/SmolVLM-256M-Instruct
output_dir: runs/pictures
steps: 10
data:
  train: runs/pictures-data/train.jsonl
  eval: runs/pictures-data/test.jsonl
  image: {do_image_splitting: false}
rewards: [f1]
batch: {prompts: 4, samples: 32}
sampling: {max_tokens: 1}
optimizer: {lr: 3e-6}
