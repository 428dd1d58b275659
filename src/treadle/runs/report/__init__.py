"""`treadle report`: `contents` reads the runs, and `page` puts them in one file with the script that draws them."""
