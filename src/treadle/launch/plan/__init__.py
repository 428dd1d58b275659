"""What a run will need, before any weight is loaded: `sizes` of models, `memory` by phase, and `layouts` that fit."""
