# Teaches SmolVLM a rule about pictures, from rewards alone. `make pictures` draws them and runs this.
model: HuggingFaceTB/SmolVLM-256M-Instruct
output_dir: runs/pictures
steps: 16
data:
  train: runs/pictures-data/train.jsonl
  eval: runs/pictures-data/test.jsonl
  image: {do_image_splitting: false}
rewards: [f1]
batch: {prompts: 4, samples: 16}
sampling: {max_tokens: 1}
optimizer: {lr: 1e-5}
