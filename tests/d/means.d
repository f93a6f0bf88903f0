/* avg and stddev are right whatever the size of the values, and of their sums. */
#pragma D option aggsortkey
inline long NOW = 1800000000000000000;
inline long MOST = 0x7fffffffffffffff;

BEGIN
{
	@avg["times"] = avg(NOW + 10); @avg["times"] = avg(NOW + 20); @avg["times"] = avg(NOW + 30);
	@avg["times"] = avg(NOW + 40); @avg["times"] = avg(NOW + 50); @avg["times"] = avg(NOW + 61);
	@dev["times"] = stddev(NOW + 10); @dev["times"] = stddev(NOW + 20); @dev["times"] = stddev(NOW + 30);
	@dev["times"] = stddev(NOW + 40); @dev["times"] = stddev(NOW + 50); @dev["times"] = stddev(NOW + 61);

	@avg["negative"] = avg(-MOST); @avg["negative"] = avg(-MOST); @avg["negative"] = avg(-MOST + 7);
	@dev["negative"] = stddev(-MOST); @dev["negative"] = stddev(-MOST); @dev["negative"] = stddev(-MOST + 7);

	@avg["wide"] = avg(MOST); @avg["wide"] = avg(-MOST);
	@dev["wide"] = stddev(MOST); @dev["wide"] = stddev(MOST); @dev["wide"] = stddev(MOST);
	@dev["wide"] = stddev(-MOST); @dev["wide"] = stddev(-MOST); @dev["wide"] = stddev(-MOST);

	printa("%s %@d %@d\n", @avg, @dev);
	exit(0);
}
