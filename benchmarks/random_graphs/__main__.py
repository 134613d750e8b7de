from benchmarks.random_graphs.runner import main

main()
