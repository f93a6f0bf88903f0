/* An undeclared variable is as wide as the widest value that is assigned to it, wherever in the script that is. */
int declared;

BEGIN
{
	copy = 0;
	total = 0;
	byte = (char)1;
	table["k"] = 0;
	narrow = 0;
	mixed = (short)-1;
	@keys[copy] = count();
}

END
{
	printf("%d %d %d %d %d\n", total, copy, byte, table["k"], declared);
	printf("%d %d %d\n", sizeof (narrow), sizeof (byte), mixed);
	printa("%d %@d\n", @keys);
}

BEGIN
{
	total += 5000000000;
	copy = total;
	@keys[copy] = count();
	byte = 300;
	table["k"] = 1L << 40;
	declared = total;
	narrow = 7L;
	mixed = (uint32_t)3000000000;
	exit(0);
}
