// The sum of two numbers, with enough digits to round it correctly: the last one is sticky.
// x is normalised. So is y, unless it is a subnormal number of the format that the sum goes to.
module dot_add #(
    parameter X_EXP = 6,
    parameter X_DIGITS = 22,
    parameter Y_EXP = 8,
    parameter Y_DIGITS = 24,
    // With its offset, each exponent is that of its top digit, in EXP bits and with one bias.
    parameter X_OFFSET = 0,
    parameter Y_OFFSET = 0,
    parameter EXP = 8,
    parameter DOWNWARD = 0,  // the sum will be rounded down, so x - x is -0
    // This follows: a carry, the longer significand, and the guard, round and sticky bits.
    parameter DIGITS = (X_DIGITS > Y_DIGITS ? X_DIGITS : Y_DIGITS) + 4
) (
    input  wire [X_EXP+X_DIGITS+3:0] x,
    input  wire [Y_EXP+Y_DIGITS+3:0] y,
    output wire [EXP+DIGITS+3:0]     sum
);
  wire x_nan, x_inf, x_zero, x_sign, y_nan, y_inf, y_zero, y_sign;
  assign {x_nan, x_inf, x_zero, x_sign} = x[X_EXP+X_DIGITS+:4];
  assign {y_nan, y_inf, y_zero, y_sign} = y[Y_EXP+Y_DIGITS+:4];
  wire [EXP-1:0]    x_exponent = x[X_DIGITS+:X_EXP] + X_OFFSET;
  wire [EXP-1:0]    y_exponent = y[Y_DIGITS+:Y_EXP] + Y_OFFSET;
  wire [DIGITS-2:0] x_digits = {x[X_DIGITS-1:0], {(DIGITS - 1 - X_DIGITS) {1'b0}}};
  wire [DIGITS-2:0] y_digits = {y[Y_DIGITS-1:0], {(DIGITS - 1 - Y_DIGITS) {1'b0}}};

  // The number with the larger exponent leads, and the other is aligned to it.
  wire [EXP:0]      difference = x_exponent - y_exponent;
  wire              x_leads = y_zero || !(x_zero || difference[EXP]);
  wire [EXP-1:0]    exponent = x_leads ? x_exponent : y_exponent;
  wire [EXP-1:0]    distance = (difference[EXP-1:0] ^ {EXP{!x_leads}}) + !x_leads;
  wire [DIGITS-2:0] leading = x_leads ? x_digits : y_digits;
  wire [DIGITS-2:0] aligned;
  dot_shift_sticky #(.WIDTH(DIGITS - 1), .DISTANCE(EXP)) align (
      .value(x_leads ? y_digits : x_digits), .distance(distance), .shifted(aligned)
  );

  wire              subtracts = x_sign != y_sign;
  wire [DIGITS-1:0] total = leading + ({1'b0, aligned} ^ {DIGITS{subtracts}}) + subtracts;
  wire              flips = subtracts && total[DIGITS-1];
  wire [DIGITS-1:0] magnitude = (total ^ {DIGITS{flips}}) + flips;

  wire infinite = x_inf || y_inf;
  wire nan = x_nan || y_nan || (x_inf && y_inf && subtracts);
  wire zero = !infinite && ~|total;
  wire zero_sign = DOWNWARD ? x_sign || y_sign : x_sign && y_sign;
  wire sign = x_inf ? x_sign :
              y_inf ? y_sign :
              zero  ? zero_sign : (x_leads ? x_sign : y_sign) ^ flips;

  assign sum = {nan, infinite, zero, sign, exponent, magnitude};
endmodule
