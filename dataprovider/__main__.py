from dataprovider.cli import main

main(prog_name="dataprovider")
