from bvblend_cli.app import main

main()
