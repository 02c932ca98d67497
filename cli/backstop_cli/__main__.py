from backstop_cli.start import start

start()
