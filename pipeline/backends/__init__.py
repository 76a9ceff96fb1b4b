"""The two seams, and the back ends behind them."""
