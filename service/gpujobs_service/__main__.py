from gpujobs_service.cli import main

main()
