"""A stock transformers model, made to score packed trees and to decode from a shared cache."""
