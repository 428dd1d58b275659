"""Files to prompts: `jsonl` reads rows, `layouts` finds the prompt and the answer in one, `prompts` makes a set."""
