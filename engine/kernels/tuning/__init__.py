"""At start, checks a kernel set against plain torch and finds its fastest candidates."""
