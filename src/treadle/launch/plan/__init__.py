"""What a run will need, before any weight is loaded: its `memory` by phase, and the settings and layouts that fit."""
