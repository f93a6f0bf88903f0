/* Several aggregations in one printa; a key grows to the widest integer that it is given. */
BEGIN
{
	@low["k"] = min(3);
	@low["k"] = min(-1);
	@high["k"] = max(3);
	@mean["k"] = avg(2);
	@mean["k"] = avg(6);
	@spread["k"] = stddev(2);
	@spread["k"] = stddev(6);
	printa("%s %@d %@d %@d %@d\n", @low, @high, @mean, @spread);

	@total[0] = sum(10);
	@total[1L << 32] = sum(20);
	@total[2] = sum(30);
	trunc(@total, 2);
	normalize(@total, 10);
	printa("%d %4@d\n", @total);

	@steps = lquantize(15, 0, 30, 10, 2);
	exit(0);
}
