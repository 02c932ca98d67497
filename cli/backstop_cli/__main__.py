from backstop_cli.main import main

main()
