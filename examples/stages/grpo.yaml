# Stage 4: GRPO against that scorer. The rewards of weight 0 only report what it has taught.
model: runs/stages/dpo
output_dir: runs/stages/grpo
steps: 10
data:
  train: runs/stages-data/chats-train.jsonl
  eval: runs/stages-data/chats-test.jsonl
rewards:
  - {name: reward_model, args: {model: runs/stages/reward_model}}
  - {name: regex, label: offers, weight: 0, args: {pattern: 'Anything else\?$'}}
batch: {prompts: 4, samples: 6}
sampling: {max_tokens: 12}
eval: {temperature: 1}
optimizer: {lr: 5e-6}
