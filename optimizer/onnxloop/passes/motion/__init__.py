"""Work that crosses a loop's boundary: hoisting, sinking, batching and strip-mining."""
