/* Flags, widths and sizes; an integer is printed at its own size. */
union { uint64_t bits; double wide; float narrow; } number;

BEGIN
{
	printf("[%5d] [%-5d] [%05d] [%+d] [%#x] [%#o]\n", 42, 42, 42, 42, 42, 42);
	printf("[%*s] [%-*.*s] [%c] 100%%\n", 4, "ab", 4, 1, "ab", 'z');
	printf("%x %x %x %u\n", (char)-1, -1, -1L, (short)-1);
	number.bits = 0x4004000000000000;
	printf("%.2f ", number.wide);
	number.bits = 0x3fc00000;
	printf("%.2f\n", number.narrow);
	exit(0);
}
