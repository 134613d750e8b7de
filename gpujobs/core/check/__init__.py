"""From a submission to a plan: every name resolved, every shape and dtype inferred, whatever is wrong refused."""
