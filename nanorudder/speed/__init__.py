"""The same results sooner: a KV cache, packed weights, guesses, graphs and several processes."""
