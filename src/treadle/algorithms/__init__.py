"""From scored groups to optimizer steps. An algorithm supplies a column of values for each token, and a loss."""
