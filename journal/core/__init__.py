"""Events, transactions and projections, written once for every store."""
