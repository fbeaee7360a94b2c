"""`sae-pipeline serve`: the reports, with the model behind them."""
